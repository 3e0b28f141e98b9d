"""An all-reduce through a daemon with nothing but grpcio and the generated code.

python -m grpc_tools.protoc -Iproto/ringmend/v1 --python_out=. --grpc_python_out=. collectives.proto
ringmend worker --rank 0 --peers 127.0.0.1:7400,127.0.0.1:7401 &
ringmend worker --rank 1 --peers 127.0.0.1:7400,127.0.0.1:7401 &
PYTHONPATH=. python examples/grpc_client.py 127.0.0.1:7400 &
PYTHONPATH=. python examples/grpc_client.py 127.0.0.1:7401
"""

import argparse
import os
import struct

import collectives_pb2 as messages
import collectives_pb2_grpc as services
import grpc


def main() -> None:
    parser = argparse.ArgumentParser(description="Sums three numbers over the ranks of a job.")
    parser.add_argument("address", help="HOST:PORT of this rank's daemon")
    address = parser.parse_args().address
    token = os.environ.get("RINGMEND_TOKEN")
    metadata = [("authorization", f"Bearer {token}")] if token else []

    with grpc.insecure_channel(address, options=[("grpc.enable_http_proxy", 0)]) as channel:
        grpc.channel_ready_future(channel).result(timeout=60)
        daemon = services.CollectivesStub(channel)
        # This rank is in the job for as long as the stream is open.
        attachment = daemon.Attach(messages.AttachRequest(), metadata=metadata)
        attached = next(attachment)

        call = messages.CallSpec(
            session=attached.session,
            verb="all_reduce",
            op="sum",
            tensors=[messages.TensorSpec(dtype="float32", shape=[3])],
        )
        request = messages.RunRequest(call=call, data=struct.pack("<3f", 1, 2, attached.rank))
        responses = list(daemon.Run(iter([request]), metadata=metadata))
        total = struct.unpack("<3f", b"".join(response.data for response in responses))
        print(f"rank {attached.rank}: {total} from ranks {list(responses[0].members)}")

        daemon.Close(messages.CloseRequest(session=attached.session), metadata=metadata)


if __name__ == "__main__":
    main()
