"""HTML and quoted replies, taken out of a ticket's text."""
