"""A second worker, which calls each function that the leader sends it."""

from sb3_ext.parallel.launching import following

if __name__ == "__main__":
    with following() as workers:
        while (function := workers.leaders(None)) is not None:
            workers.gather(function(workers))
