"""`poold verify`: a trial of one model on this host."""
