"""A second worker, which calls each function that the leader sends it."""

import cloudpickle

from sb3_ext.parallel.launching import following

if __name__ == "__main__":
    with following() as workers:
        while order := b"".join(workers.receive(0)):
            workers.send(0, [cloudpickle.dumps(cloudpickle.loads(order)(workers))])
