"""What ``sb3-ext inspect`` shows of MBSAC and HMBSAC."""

from sb3_ext.plants import views

figures = views.figures
