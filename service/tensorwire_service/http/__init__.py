"""HTTP itself: request bodies, media types and error responses. Knows no session."""
