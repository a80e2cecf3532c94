const { workspace } = require("vscode");
const { LanguageClient } = require("vscode-languageclient/node");

let client;

exports.activate = () => {
  const server = { command: workspace.getConfiguration("krn").get("path"), args: ["lsp"] };
  client = new LanguageClient("krn", "krn", server, { documentSelector: [{ language: "krn" }] });
  return client.start();
};

exports.deactivate = () => client?.stop();
