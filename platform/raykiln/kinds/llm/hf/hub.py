from raykiln.storage.hub import HUB_ID, HubRepo, RepoType

__all__ = ["HUB_ID", "HubRepo", "RepoType"]
