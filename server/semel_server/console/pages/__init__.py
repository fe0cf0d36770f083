"""The console's pages. Each takes a `Visit`, asks AdminService, and fills a template."""
