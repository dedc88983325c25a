"""``loaderbench watch`` puts this folder on PYTHONPATH, so that Python runs ``sitecustomize`` before the script."""
