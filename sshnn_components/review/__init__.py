"""The review server and its front end, which is in static/."""
