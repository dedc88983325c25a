"""What is asked. Every study is a way of choosing cases for the same runner."""
