// A client of octavo_api.v1.Executor, made from the protos as it loads.

import { readFileSync } from "node:fs";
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

// `tlsCa` turns TLS on. It names a PEM file, or is "public" for the public authorities.
export function connect(address, { apiKey, tlsCa } = {}) {
  const credentials = tlsCa
    ? grpc.credentials.createSsl(tlsCa === "public" ? null : readFileSync(tlsCa))
    : grpc.credentials.createInsecure();
  // gRPC's call credentials would need TLS.
  const showKey = (options, next) =>
    new grpc.InterceptingCall(next(options), {
      start(metadata, listener, proceed) {
        metadata.set("authorization", `Bearer ${apiKey}`);
        proceed(metadata, listener);
      },
    });
  return new Executor(address, credentials, {
    interceptors: apiKey ? [showKey] : [],
    "grpc.max_receive_message_length": MAX_MESSAGE_BYTES,
    "grpc.enable_http_proxy": 0,
  });
}
