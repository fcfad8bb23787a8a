// A client of octavo_api.v1.Executor, made from the protos as it loads.

import { fileURLToPath } from "node:url";
import grpc from "@grpc/grpc-js";
import protoLoader from "@grpc/proto-loader";

const MAX_MESSAGE_BYTES = 16 << 20;

const definition = protoLoader.loadSync("octavo_api/v1/executor.proto", {
  includeDirs: [fileURLToPath(new URL("../../protos", import.meta.url))],
  // A seed has more bits than a JavaScript number.
  longs: String,
  enums: String,
  defaults: true,
});
const { Executor } = grpc.loadPackageDefinition(definition).octavo_api.v1;

export function connect(address) {
  return new Executor(address, grpc.credentials.createInsecure(), {
    "grpc.max_receive_message_length": MAX_MESSAGE_BYTES,
    "grpc.enable_http_proxy": 0,
  });
}
