// Prints an answer as it is written.

import { connect } from "./octavo.js";

const [address, question, maxTokens = "64"] = process.argv.slice(2);
if (question === undefined) {
  console.error("usage: node stream.js HOST:PORT QUESTION [MAX_TOKENS]");
  process.exit(2);
}

const request = {
  prompt: { chat: { messages: [{ role: "user", content: question }] } },
  maxTokens: Number(maxTokens),
};
let client;
try {
  const { OCTAVO_API_KEY: apiKey, OCTAVO_TLS_CA: tlsCa } = process.env;
  client = connect(address, { apiKey, tlsCa });
  for await (const { outputs, usage } of client.generateStream(request)) {
    for (const output of outputs) process.stdout.write(output.text);
    if (usage) console.log(`\n(${usage.numOutputTokens} tokens)`);
  }
} catch (error) {
  console.error(`error: ${error.details ?? error.message}`);
  process.exitCode = 1;
} finally {
  client?.close();
}
