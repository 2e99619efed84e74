"""Ray Serve and HTTP: the application builder, the four deployments and the API."""
