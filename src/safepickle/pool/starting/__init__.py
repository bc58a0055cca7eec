"""Starting workers: choosing the way, and the fork servers. `forkserver` runs in a server."""
