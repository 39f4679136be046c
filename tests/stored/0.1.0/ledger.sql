BEGIN TRANSACTION;
CREATE TABLE quotad_format (version INTEGER NOT NULL);
INSERT INTO "quotad_format" VALUES(1);
CREATE TABLE quotad_holdings (
        purse TEXT NOT NULL, node TEXT NOT NULL, period TEXT NOT NULL, spent TEXT NOT NULL, reserved TEXT NOT NULL,
        ceiling TEXT NOT NULL, short INTEGER NOT NULL, at DOUBLE PRECISION NOT NULL, PRIMARY KEY (purse, node)
    );
INSERT INTO "quotad_holdings" VALUES('["", "job", "", "api_calls"]','node-1 bde75652','','1','0','1',0,1.79907790702849960324e+09);
INSERT INTO "quotad_holdings" VALUES('["", "job", "", "api_usd"]','node-1 bde75652','','0.1000','0.0000','0.406250',0,1.79907790702849960324e+09);
INSERT INTO "quotad_holdings" VALUES('["", "job", "", "tool_calls"]','node-1 bde75652','','0','0','0',0,1.79907790632368779189e+09);
INSERT INTO "quotad_holdings" VALUES('["profile", "job", "2027-01", "api_calls"]','node-1 bde75652','2027-01','1','0','1',0,1.79907790702849960324e+09);
INSERT INTO "quotad_holdings" VALUES('["profile", "job", "2027-01", "api_usd"]','node-1 bde75652','2027-01','0.1000','0.0000','6.343750',0,1.79907790702849960324e+09);
CREATE TABLE quotad_proposals (
        id TEXT PRIMARY KEY, session TEXT NOT NULL, subject TEXT NOT NULL, created_at DOUBLE PRECISION NOT NULL,
        state TEXT NOT NULL, data TEXT NOT NULL
    );
INSERT INTO "quotad_proposals" VALUES('d9859bb726554c36b1fa','job','',1.79907790634762358664e+09,'pending','{"id":"d9859bb726554c36b1fa","session":"job","intent":"{\"action\":\"refund\",\"nonce\":\"aa4262772ea8d130\",\"parameters\":{\"amount\":80,\"order\":\"1041\",\"recipient\":\"customer@example.org\"},\"session\":\"job\"}","reason":"The customer was charged twice.","source":"","verdict":"escalate","ruling":"it cannot be undone","state":"pending","node":"node-1 bde75652","created_at":1799077906.3476236,"expires_at":1799081506.3476236,"subject":"","grant":null,"decided_by":null,"outcome":null}');
CREATE TABLE quotad_sessions (
        id TEXT PRIMARY KEY, serial INTEGER NOT NULL, state TEXT NOT NULL, at DOUBLE PRECISION NOT NULL,
        data TEXT NOT NULL
    );
CREATE TABLE quotad_totals (
        session TEXT NOT NULL, node TEXT NOT NULL, at DOUBLE PRECISION NOT NULL, used TEXT NOT NULL,
        PRIMARY KEY (session, node)
    );
CREATE INDEX quotad_holdings_by_period ON quotad_holdings (period);
CREATE INDEX quotad_sessions_by_state ON quotad_sessions (state, at);
CREATE INDEX quotad_proposals_by_session ON quotad_proposals (session, created_at);
CREATE INDEX quotad_proposals_by_state ON quotad_proposals (state, created_at);
CREATE INDEX quotad_proposals_by_time ON quotad_proposals (created_at)
    ;
COMMIT;
PRAGMA user_version = 0;
