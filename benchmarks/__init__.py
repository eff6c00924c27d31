"""`make bench`. docs/performance.md says what each part measures, and how."""
