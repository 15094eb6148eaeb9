# Untested. The build context is the root of the checkout.
FROM python:3.13-slim AS build
COPY . /source
RUN python -m venv /venv && /venv/bin/pip install --no-cache-dir /source

FROM python:3.13-slim
COPY --from=build /venv /venv
ENV PATH=/venv/bin:$PATH PYTHONUNBUFFERED=1
RUN useradd --create-home agents
USER agents
WORKDIR /home/agents
COPY deploy/agents.py .
EXPOSE 8081
HEALTHCHECK --interval=5s CMD ["python", "-c", "from http.client import HTTPConnection as C; c = C('127.0.0.1', 8081); c.request('GET', '/readyz'); raise SystemExit(c.getresponse().status != 200)"]
CMD ["protolink-bus", "serve", "agents.py", "--health-host", "0.0.0.0", "--health-port", "8081", "--log-format", "json"]
