"""What the stages work with: a request and its progress, the workers, the choice among instances, and the books."""
