"""Tables, figures and a page, from traces alone. See `docs/reports.md`."""
