"""What the routes share: the request context, its execution, its response and the OpenAPI document."""
