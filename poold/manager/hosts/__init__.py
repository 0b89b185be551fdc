"""Hosts that join by invitation: their certificates, and the limits of what they may ask for."""
