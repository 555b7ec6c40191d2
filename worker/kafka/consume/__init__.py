"""Reading the input topics as a member of the group."""
