"""The studies behind the commands. Every study is a way of choosing cases for the same runner."""
