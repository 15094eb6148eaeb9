import { startShell } from "./shell/shell.js";
import { VIEWS } from "./views.js";

startShell(VIEWS);
