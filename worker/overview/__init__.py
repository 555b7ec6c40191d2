"""`report`: what the topics say of the labels, their corrections and new kinds of ticket."""
