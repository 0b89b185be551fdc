"""The limits of keys and teams: this router's shares of them, and the reservations that requests make in those."""
