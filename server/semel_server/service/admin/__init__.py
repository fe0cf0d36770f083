"""`semel.v1.AdminService`."""

from semel_server.service.admin.service import AdminService

__all__ = ["AdminService"]
