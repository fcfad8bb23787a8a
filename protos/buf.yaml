version: v2
lint:
  use: [STANDARD, COMMENTS]
  except:
    # The services are named Executor and Worker.
    - SERVICE_SUFFIX
    # One GenerateRequest serves the unary, streaming and multiplexed calls.
    - RPC_REQUEST_RESPONSE_UNIQUE
    - RPC_REQUEST_STANDARD_NAME
    - RPC_RESPONSE_STANDARD_NAME
breaking:
  use: [FILE]
