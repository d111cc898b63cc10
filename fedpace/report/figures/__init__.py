"""The report's figures. Each is one panel, so that the page can stack them on a phone."""
