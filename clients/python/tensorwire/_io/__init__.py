"""Arrays, nested containers and files on the client's side."""
