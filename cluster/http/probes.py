"""The small routes that tools try before they generate."""

from fastapi import APIRouter

from foredraft.cluster.api.service import Service


def router(service: Service) -> APIRouter:
    """The routes that need the API key."""
    return APIRouter()


def open_router(service: Service) -> APIRouter:
    """The routes that need no key."""
    return APIRouter()
