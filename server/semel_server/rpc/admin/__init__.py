"""`semel.v1.AdminService`."""

from semel_server.rpc.admin.service import AdminService

__all__ = ["AdminService"]
