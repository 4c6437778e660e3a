"""`gyroscan line`: cameras, PLC and MQTT, as a client of the REST API. It imports no torch."""
