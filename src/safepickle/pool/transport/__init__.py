"""What both sides use to move tasks and results: payloads, frames, sockets and descriptors."""
