# openapi.py adds the version, the rewards' names, the limit on samples and the need for a token.
openapi: 3.1.0
info:
  title: rewardstream
  description: Scores the responses of language models with the rewards of this server's config.
paths:
  /v1/score:
    post:
      operationId: score
      summary: Score samples
      description: >-
        Answers when every sample has its score. Closing the connection cancels the samples that still wait.
        The request changes nothing, so it is safe to send again.
      requestBody:
        required: true
        content:
          application/json:
            schema: {$ref: "#/components/schemas/ScoreRequest"}
            example: {samples: [{id: a1, prompt: "2+2?", response: "4", ground_truth: "4"}]}
      responses:
        "200":
          description: One score for each row, in order. A reward's failure is a score with the status `failed`.
          content:
            application/json:
              schema:
                type: object
                required: [scores]
                properties:
                  scores: {type: array, items: {$ref: "#/components/schemas/Score"}}
        "400":
          description: The body or a row is wrong. No row has been scored.
          content: &error
            application/json:
              schema: {$ref: "#/components/schemas/Error"}
        "401":
          description: The token is missing, or no team has it.
          content: *error
        "403":
          description: The server has no tokens, and the request came from a web page or was not addressed to localhost.
          content: *error
        "413":
          description: The request has too many samples or bytes. Split it between two groups.
          content: *error
        "429":
          description: The team has too much in open requests. Send the request again later.
          headers:
            Retry-After:
              description: The seconds to wait.
              required: true
              schema: {type: integer, minimum: 1}
          content: *error
  /health:
    get:
      operationId: health
      summary: Tell whether the server can reach Redis
      responses:
        "200":
          description: Redis answers.
          content:
            application/json:
              schema:
                type: object
                required: [status, workers]
                properties:
                  status: {type: string, const: ok}
                  workers:
                    description: The number of live reward workers in each pool.
                    type: object
                    additionalProperties: {type: integer, minimum: 0}
        "503":
          description: Redis does not answer.
          content: *error
  /metrics:
    get:
      operationId: metrics
      summary: Get this server's metrics, by team
      responses:
        "200":
          description: The metrics, in Prometheus's text format.
          content:
            text/plain:
              schema: {type: string}
  /openapi.json:
    get:
      operationId: openapi
      summary: Get this description
      responses:
        "200":
          description: The OpenAPI description.
          content:
            application/json:
              schema: {type: object}
components:
  securitySchemes:
    teamToken: {type: http, scheme: bearer}
  schemas:
    ScoreRequest:
      type: object
      required: [samples]
      additionalProperties: false
      properties:
        samples:
          description: The rows to score. Neighbouring rows with the same prompt are a group.
          type: array
          items: {$ref: "#/components/schemas/Row"}
        rewards:
          description: The rewards to run. Without this key, all rewards run.
          type: [array, "null"]
          minItems: 1
          items: {type: string}
    Row:
      description: >-
        One response. A row needs `response`, or `messages` with a message of the assistant. Any other key reaches the
        rewards in `sample.extra`. As in a file, a key may be spelt in another letter case.
      type: object
      anyOf:
        - required: [response]
          properties:
            response: {type: [string, number]}
        - required: [messages]
          properties:
            messages:
              type: array
              contains: {type: object, required: [role], properties: {role: {const: assistant}}}
      properties:
        id:
          description: Returned with the row's score. The default is the row's index, from 0.
          type: [string, number, boolean, "null"]
        prompt:
          description: Text, or chat messages.
          type: [string, number, array, "null"]
          items: {$ref: "#/components/schemas/Message"}
        response:
          description: The model's last reply, with its thoughts.
          type: [string, number, "null"]
        messages:
          description: The whole conversation.
          anyOf:
            - {type: array, items: {$ref: "#/components/schemas/Message"}}
            - {$ref: "#/components/schemas/Empty"}
        ground_truth:
          description: Any value that the rewards compare the response with, such as an answer or tests.
        data_source:
          description: Where the row is from. A reward may be limited to some sources.
          type: [string, number, "null"]
        token_count:
          description: How many tokens were sampled.
          anyOf:
            - {type: integer, minimum: 0, maximum: 999999999999999999}
            - {type: [string, "null"], pattern: "^( *[0-9]{1,18}(\\.0)? *)?$"}
        starts_in_thought:
          description: Whether the prompt has opened a thought, so that the response has at most the closing tag.
          anyOf:
            - {type: boolean}
            - {enum: [1, "1", "0", "true", "false", "True", "False", "yes", "no"]}
            - {$ref: "#/components/schemas/Empty"}
    Empty:
      description: A value that counts as absent, as an empty cell does in a file.
      enum: [null, "", [], {}, 0, false]
    Message:
      type: object
      required: [role]
      properties:
        role: {type: string}
      anyOf:
        - required: [content]
          properties:
            content: {type: [string, array]}
        - required: [tool_calls]
          properties:
            tool_calls: {type: array, minItems: 1}
    Score:
      description: The outcome for one row. It equals the line that `rewardstream score` writes.
      type: object
      required: [id, status, reward, rewards, metrics, error]
      properties:
        id: {type: [string, integer, boolean]}
        status:
          description: A sample is `skipped` if no reward gave it a value, and none failed.
          type: string
          enum: [scored, failed, skipped]
        reward:
          description: The combined reward. It is a number exactly when the status is `scored`.
          type: [number, "null"]
        rewards:
          description: Each reward's own value, before its weight is applied.
          type: object
          additionalProperties: {type: [number, "null"]}
        metrics:
          description: The other values that the rewards have reported.
          type: object
        error:
          description: Why the sample failed.
          type: [string, "null"]
    Error:
      type: object
      required: [error]
      properties:
        error:
          description: What was wrong, and where.
          type: string
        row:
          description: The index in `samples` of the row that is at fault, if one is.
          type: integer
          minimum: 0
