"""The HTTP layer below the routes: connections, request bodies, media types and error responses."""
