"""An EHR that launches the app: SMART endpoints on the mock FHIR server, and a user who follows redirects."""

import base64
import hashlib
import html
import json
import re
import time
from urllib.parse import parse_qsl, urlencode, urlsplit

import jwt
from werkzeug import Response

from cds_service.settings import Client, ServerOptions, Settings, SmartSettings
from cds_service.web.app import create_app
from tests.serving import NOW, fetch_cards

TOKEN = "access-token-of-the-ehr"
IFRAME_HEADERS = {"Sec-Fetch-Dest": "iframe"}


class SmartEhr:
    """An EHR's SMART endpoints.

    `grant`, `identity` and `discovery` override fields of its responses. A value of None omits the field.
    """

    def __init__(self, mock, patient):
        self.mock = mock
        self.patient = patient
        self.url = mock.url
        self.grant = {}
        self.identity = {}
        self.discovery = {}
        self.authorization_query = {}
        mock.resources[:] = patient.resources
        mock.add_route(
            "smart-configuration",
            lambda _: _drop_none_values(self._build_discovery_document() | self.discovery),
        )
        mock.add_route("^/token", self._handle_token_request)
        mock.add_route("^/fhir/RiskAssessment", 201)

    def _build_discovery_document(self):
        return {
            "authorization_endpoint": f"{self.mock.origin}/authorize",
            "token_endpoint": f"{self.mock.origin}/token",
            "issuer": self.mock.origin,
            "capabilities": ["permission-v2"],
        }

    def _handle_token_request(self, request):
        digest = hashlib.sha256(request.form["code_verifier"].encode()).digest()
        if (
            base64.urlsafe_b64encode(digest).decode().rstrip("=")
            != self.authorization_query["code_challenge"]
        ):
            return Response('{"error": "invalid_grant"}', 400, mimetype="application/json")
        identity = {
            "iss": self.mock.origin,
            "aud": self.authorization_query["client_id"],
            "exp": int(time.time()) + 60,
            "fhirUser": f"{self.url}/Practitioner/anna",
        }
        grant = {
            "access_token": TOKEN,
            "token_type": "Bearer",
            "expires_in": 3600,
            "scope": self.authorization_query["scope"],
            "patient": self.patient.id,
            "id_token": jwt.encode(
                _drop_none_values(identity | self.identity), jwt.PyJWK({"kty": "oct", "k": "k" * 43})
            ),
        }
        return _drop_none_values(grant | self.grant)

    def fetch_card(self, browser, service="ici-risk", orders=None):
        """Call the hook, prepare the launch that the card's link would start, and return the card."""
        request = self.patient.build_hook_request("order-sign" if orders else "patient-view", orders)
        [card] = fetch_cards(browser, service, request | {"fhirServer": self.url})
        [link] = [link for link in card["links"] if link["type"] == "smart"]
        self.grant["appContext"] = link["appContext"]
        return card

    def begin_launch(self, browser, headers=None, **query):
        """Return the callback URL, or the app's response if it did not redirect to the EHR."""
        url = "/smart/launch?" + urlencode(_drop_none_values({"iss": self.url, "launch": "abc"} | query))
        while not url.startswith(self.mock.origin):
            response = browser.get(url, headers=headers)
            if response.status_code != 302:
                return response
            url = response.location
        self.authorization_query = dict(parse_qsl(urlsplit(url).query))
        callback_query = urlencode({"code": "xyz", "state": self.authorization_query["state"]})
        return f"{self.authorization_query['redirect_uri']}?{callback_query}"

    def launch(self, browser, headers=None, **query):
        response = browser.get(self.begin_launch(browser, headers, **query), headers=headers)
        assert response.status_code == 200, extract_page_text(response)
        return AppSession(browser, re.search(r'name="session" value="([^"]+)"', response.text)[1], headers)

    def get_saved_resources(self):
        return [json.loads(request.data) for request in self.mock.find_requests("RiskAssessment")]


class AppSession:
    def __init__(self, browser, handle, headers=None):
        self.browser = browser
        self.handle = handle
        self.headers = headers

    def post(self, form=None, path="/smart/app"):
        return self.browser.post(path, data={"session": self.handle} | (form or {}), headers=self.headers)

    def fetch_text(self, form=None):
        response = self.post(form)
        assert response.status_code == 200, extract_page_text(response)
        return extract_page_text(response)

    def fetch_save_keys(self, form=None):
        """Return the value of each save button, by the title of its result."""
        matches = re.findall(r'name="save" value="(\w+)".*?chart: ([^"]+)"', self.post(form).text)
        return {html.unescape(title): key for key, title in matches}


def create_smart_app(directory, server, smart=None, **settings):
    """Return the Flask application, from which tests create their clients."""
    client = Client(issuer="open", jwks="", fhir_servers=(server,), smart=SmartSettings(**smart or {}))
    settings = {"public_url": "http://localhost", "database": f"sqlite:///{directory}/cds.db"} | settings
    return create_app(Settings(**settings), ServerOptions(open_client=client, as_of=NOW))


def extract_page_text(response):
    assert response.mimetype == "text/html"
    return " ".join(html.unescape(re.sub(r"<[^>]+>", " ", response.text)).split())


def _drop_none_values(fields):
    return {name: value for name, value in fields.items() if value is not None}
