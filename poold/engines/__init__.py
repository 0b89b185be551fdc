"""What poold knows about each kind of engine. No other package names an engine or holds one of its flags."""
