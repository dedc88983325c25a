"""Where samples live. A backend is picklable, and opens its handles in the process that uses them."""
