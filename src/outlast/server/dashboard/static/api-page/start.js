// Shows this server's OpenAPI description in Swagger UI. The page is in the origin that holds the user's key, so it
// takes no settings from its address, asks no online validator, and stores no key that is typed into it.

SwaggerUIBundle({
  dom_id: "#viewer",
  url: "openapi.json",
  queryConfigEnabled: false,
  validatorUrl: null,
  persistAuthorization: false,
});
