"""Groups of sessions: who is a member on this server, and how members on different servers find each other."""
