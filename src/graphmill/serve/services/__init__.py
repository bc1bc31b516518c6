"""A service answers the routes for one version of one model. It knows nothing of HTTP but the statuses."""
