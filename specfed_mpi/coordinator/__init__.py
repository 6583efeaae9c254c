"""The server's dealings with sites. To a site, the server is the coordinator."""
