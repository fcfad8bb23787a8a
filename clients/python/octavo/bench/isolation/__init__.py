"""`octavo bench isolation`: what one tenant's costliest requests do to the other tenants."""
