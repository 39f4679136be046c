"""What the gateway knows of paid APIs: their routes, requests, replies and prices. No I/O."""
