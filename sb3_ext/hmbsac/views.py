"""What ``sb3-ext inspect`` shows of MBSAC and HMBSAC."""

from sb3_ext.plants.views import figures

__all__ = ["figures"]
