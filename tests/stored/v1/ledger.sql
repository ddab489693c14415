CREATE SCHEMA adjudge;
CREATE TABLE adjudge.ledger_format (
    version bigint NOT NULL
);
CREATE TABLE adjudge.records (
    seq bigint NOT NULL,
    kind text NOT NULL,
    id text,
    "time" text NOT NULL,
    run text,
    commitment bytea NOT NULL,
    hash bytea NOT NULL,
    erased_by bigint,
    subject text,
    owner text,
    state bytea,
    tokens bigint,
    cost bigint,
    salt bytea,
    content text
);
CREATE TABLE adjudge.runs (
    run text NOT NULL,
    n bigint NOT NULL,
    tokens bigint NOT NULL,
    cost bigint NOT NULL,
    priced bigint NOT NULL
);
CREATE TABLE adjudge.tallies (
    run text NOT NULL,
    rule text NOT NULL,
    status text NOT NULL,
    value text NOT NULL,
    bucket bigint NOT NULL,
    n bigint NOT NULL
);
CREATE TABLE adjudge.verdicts (
    seq bigint NOT NULL,
    rule text NOT NULL,
    status text NOT NULL,
    value text NOT NULL,
    bucket bigint NOT NULL
);
INSERT INTO adjudge.ledger_format VALUES (1);
INSERT INTO adjudge.records VALUES (1, 'decision', '01a2e74e-4e5c-7371-a371-3bff42068134', '2027-01-05T19:23:18.502938+00:00', '01a2e74e-4e5c-7371-a371-3bfe24746130', '\xd2aefba6f5a869f52fa52e95dafdb407ce5710167d22d4b6c963d0f469db7522', '\xe689bcc507e29d20411d4ff634b99c9a7703d116aa7e68f863f17e280eb6a409', NULL, 'T-1', 't-1@example.com', '\x5a6278e097c18f77d312c92c4b97c894', 379, 0, '\x8af168b78f61af87467ff3f320b5eaf4', '{"decision_id":"01a2e74e-4e5c-7371-a371-3bff42068134","time":"2027-01-05T19:23:18.502938+00:00","run":"01a2e74e-4e5c-7371-a371-3bfe24746130","verdicts":{"refund":{"status":"decided","value":true},"team":{"status":"decided","value":"billing"},"urgency":{"status":"decided","value":"High"}},"evidence":{"requests":[{"decision_id":"01a2e74e-4e5c-7371-a371-3bff42068134","provider":"scripted","model":"scripted","state":{"subject":"Größe","body":"I was charged twice."},"questions":{"refund":{"instructions":"The customer asks for a refund.","criteria":{"true":"They dispute a charge."},"type":"noul"},"team":{"instructions":"Which team?","criteria":{"billing":"Payments.","bugs":null,"none":"Neither."},"type":"choice"},"urgency":{"instructions":"How urgent?","criteria":["Low","High"],"type":"score"}},"answers":{"refund":{"probability":0.95,"passage":null,"type":"noul"},"team":{"choice":"billing","probabilities":{"billing":1.0,"bugs":0.0,"none":0.0},"confidence":1.0,"passage":null,"type":"choice"},"urgency":{"score":0.95,"probabilities":[0.05,0.95],"confidence":0.9,"passage":null,"type":"score"}},"usage":{"input_tokens":379,"output_tokens":0},"cost":0.0,"cached":false,"saved_tokens":0,"duration":0.00013382599998597774,"request_id":null,"escalated":false}],"rules":{"refund":{"question":{"instructions":"The customer asks for a refund.","criteria":{"true":"They dispute a charge."},"type":"noul"},"name":"refund","kind":"question"},"team":{"question":{"instructions":"Which team?","criteria":{"billing":"Payments.","bugs":null,"none":"Neither."},"type":"choice"},"name":null,"kind":"question"},"urgency":{"question":{"instructions":"How urgent?","criteria":["Low","High"],"type":"score"},"name":null,"kind":"question"}},"judgments":[{"decision_id":"01a2e74e-4e5c-7371-a371-3bff42068134","rule":"refund","label":"refund","question_id":"refund","instructions":"The customer asks for a refund.","probability":0.95,"truth":true,"kind":"noul"},{"decision_id":"01a2e74e-4e5c-7371-a371-3bff42068134","rule":"team","label":"Which team?","question_id":"team","instructions":"Which team?","choice":"billing","confidence":1.0,"probabilities":{"billing":1.0,"bugs":0.0,"none":0.0},"accepted":true,"kind":"choice"},{"decision_id":"01a2e74e-4e5c-7371-a371-3bff42068134","rule":"urgency","label":"How urgent?","question_id":"urgency","instructions":"How urgent?","score":0.95,"confidence":0.9,"probabilities":[0.05,0.95],"accepted":true,"kind":"score"}],"policy":{"noul":{"yes_above":0.9,"no_below":0.1},"choice":{"min_confidence":0.5},"score":{"min_confidence":0.5},"rules":{}},"escalates_to":null,"version":1},"subject":"T-1","owner":"T-1@example.com","tags":{"release":"7"},"error":null,"unanswered":null,"cache":null,"version":1}');
INSERT INTO adjudge.records VALUES (5, 'purge', NULL, '2027-01-05T19:23:18.836682+00:00', NULL, '\x8b84d15b94f94fc18d80e5873dade913608e75b405857f5162cb6d764403351e', '\xf64bbeb0466cec000d6b70e7624d78a967b296ccb4db3cff6af35c77cccaba5b', NULL, NULL, NULL, NULL, NULL, NULL, '\x75555f6ad0427fe204d6b93a7ac45167', '4');
INSERT INTO adjudge.records VALUES (3, 'decision', '01a2e74e-4e5e-7126-ac83-9f029342bfda', '2027-01-05T19:23:18.507821+00:00', '01a2e74e-4e5c-7371-a371-3bfe24746130', '\x3471d79e1cfd855ec0988b537d76a4bb0d048c11bf7ec7e67edb10340c0a0bd3', '\x8723352819337a95cf11cf5c2615e78c34c4ae34e0103d8862efaa814fc3d698', NULL, 'T-3', 't-3@example.com', '\x4ce1618e651277ce30a1355b7427b5cc', 0, 0, '\xa3fea1a2ba5b9f9996fba01341451cb3', '{"decision_id":"01a2e74e-4e5e-7126-ac83-9f029342bfda","time":"2027-01-05T19:23:18.507821+00:00","run":"01a2e74e-4e5c-7371-a371-3bfe24746130","verdicts":{"refund":{"status":"failed","value":null},"team":{"status":"failed","value":null},"urgency":{"status":"failed","value":null}},"evidence":{"requests":[],"rules":{"refund":{"question":{"instructions":"The customer asks for a refund.","criteria":{"true":"They dispute a charge."},"type":"noul"},"name":"refund","kind":"question"},"team":{"question":{"instructions":"Which team?","criteria":{"billing":"Payments.","bugs":null,"none":"Neither."},"type":"choice"},"name":null,"kind":"question"},"urgency":{"question":{"instructions":"How urgent?","criteria":["Low","High"],"type":"score"},"name":null,"kind":"question"}},"judgments":[],"policy":{"noul":{"yes_above":0.9,"no_below":0.1},"choice":{"min_confidence":0.5},"score":{"min_confidence":0.5},"rules":{}},"escalates_to":null,"version":1},"subject":"T-3","owner":"T-3@example.com","tags":{"release":"7"},"error":"It timed out.","unanswered":"It is slow.","cache":null,"version":1}');
INSERT INTO adjudge.records VALUES (4, 'erasure', NULL, '2027-01-05T19:23:18.768642+00:00', NULL, '\x37f52b1dfb98ffc66649da4ff91d8950377243436afe13946f108706018afb3d', '\xa0ceb97423513a1122b10f374ba93381d61bd2ab92f1c055ea95d39800e841da', NULL, NULL, NULL, NULL, NULL, NULL, '\xbba6157a19a3d98540f897508d9fbc81', '{"records":[2],"decisions":1,"caches":[]}');
INSERT INTO adjudge.records VALUES (2, 'decision', '01a2e74e-4e5e-7126-ac83-9f016d2a7a0a', '2027-01-05T19:23:18.507711+00:00', '01a2e74e-4e5c-7371-a371-3bfe24746130', '\x77038d8398f9c5311fb5950c04ca43e2315455af434f84db841b0bade3c50d00', '\x249ed4b8461b27f4ecae663c9d83e3a468cb360a9ccdc3793fc79c0874a1fe17', 4, NULL, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO adjudge.records VALUES (6, 'review', '01a2e74e-4e5c-7371-a371-3bff42068134', '2027-01-05T19:23:18.875814+00:00', NULL, '\x745bbcc00cbf1fae67a4b5f53be44a081c9f495c00d3d326dc8d4bb8c7438732', '\x02c7bf5654ef7419998b38467a21f150c4d4ed845b0686b119e14074e12e0575', NULL, NULL, NULL, NULL, NULL, NULL, '\xf69a49bd0747b967c0fe031258d9a42e', '{"decision_id":"01a2e74e-4e5c-7371-a371-3bff42068134","time":"2027-01-05T19:23:18.875814+00:00","rule":"team","label":"bugs","is_audit":false}');
INSERT INTO adjudge.runs VALUES ('01a2e74e-4e5c-7371-a371-3bfe24746130', 2, 379, 0, 2);
INSERT INTO adjudge.tallies VALUES ('01a2e74e-4e5c-7371-a371-3bfe24746130', 'refund', 'failed', 'failed', -1, 1);
INSERT INTO adjudge.tallies VALUES ('01a2e74e-4e5c-7371-a371-3bfe24746130', 'team', 'failed', 'failed', -1, 1);
INSERT INTO adjudge.tallies VALUES ('01a2e74e-4e5c-7371-a371-3bfe24746130', 'urgency', 'failed', 'failed', -1, 1);
INSERT INTO adjudge.tallies VALUES ('01a2e74e-4e5c-7371-a371-3bfe24746130', 'refund', 'decided', 'true', 190, 1);
INSERT INTO adjudge.tallies VALUES ('01a2e74e-4e5c-7371-a371-3bfe24746130', 'team', 'decided', 'billing', 200, 1);
INSERT INTO adjudge.tallies VALUES ('01a2e74e-4e5c-7371-a371-3bfe24746130', 'urgency', 'decided', 'High', 180, 1);
INSERT INTO adjudge.verdicts VALUES (1, 'refund', 'decided', 'true', 190);
INSERT INTO adjudge.verdicts VALUES (1, 'team', 'decided', 'billing', 200);
INSERT INTO adjudge.verdicts VALUES (1, 'urgency', 'decided', 'High', 180);
INSERT INTO adjudge.verdicts VALUES (3, 'refund', 'failed', 'failed', -1);
INSERT INTO adjudge.verdicts VALUES (3, 'team', 'failed', 'failed', -1);
INSERT INTO adjudge.verdicts VALUES (3, 'urgency', 'failed', 'failed', -1);
ALTER TABLE ONLY adjudge.records
    ADD CONSTRAINT records_pkey PRIMARY KEY (seq);
ALTER TABLE ONLY adjudge.runs
    ADD CONSTRAINT runs_pkey PRIMARY KEY (run);
ALTER TABLE ONLY adjudge.tallies
    ADD CONSTRAINT tallies_pkey PRIMARY KEY (run, rule, status, value, bucket);
ALTER TABLE ONLY adjudge.verdicts
    ADD CONSTRAINT verdicts_pkey PRIMARY KEY (seq, rule);
CREATE INDEX records_by_id ON adjudge.records USING btree (id);
CREATE INDEX records_by_kind ON adjudge.records USING btree (kind, seq) WHERE (kind <> 'decision'::text);
CREATE INDEX records_by_owner ON adjudge.records USING btree (owner, seq) WHERE (owner IS NOT NULL);
CREATE INDEX records_by_run ON adjudge.records USING btree (run, seq);
CREATE INDEX records_by_subject ON adjudge.records USING btree (subject, seq) WHERE (subject IS NOT NULL);
CREATE INDEX records_by_time ON adjudge.records USING btree ("time", seq);
CREATE INDEX verdicts_by_rule ON adjudge.verdicts USING btree (rule, seq);
CREATE INDEX verdicts_by_value ON adjudge.verdicts USING btree (value, seq);
