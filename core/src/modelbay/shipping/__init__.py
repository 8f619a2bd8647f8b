"""Models for other programs and other people: bundles for the hosts, and deliveries."""
