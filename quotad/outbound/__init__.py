"""What credential issuers and alert receivers share: HTTP, retries, secrets and signatures."""
