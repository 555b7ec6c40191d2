"""From a ticket's text to the words that the model reads."""
