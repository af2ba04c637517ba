"""What the roles say to each other, and how it is written in a stream entry."""
