"""The unprivileged process that sandboxes talk to: DNS and the name check."""
