"""Which language a ticket is written in."""
